"""Where each kind of benchmark comes from and what its columns mean."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from capprov.evaluation.items import Item, Protocol
from capprov.evaluation.readers import layouts, special
from capprov.evaluation.readers.columns import to_item
from capprov.evaluation.readers.sources import Row
from capprov.study.benchmarks import Columns

MMLU_GROUPS = {
    "social_sciences": (
        "econometrics", "high_school_geography", "high_school_government_and_politics", "high_school_macroeconomics",
        "high_school_microeconomics", "high_school_psychology", "human_sexuality", "professional_psychology",
        "public_relations", "security_studies", "sociology", "us_foreign_policy",
    ),
    "stem": (
        "abstract_algebra", "astronomy", "college_biology", "college_chemistry", "college_computer_science",
        "college_mathematics", "college_physics", "computer_security", "conceptual_physics", "electrical_engineering",
        "elementary_mathematics", "high_school_biology", "high_school_chemistry", "high_school_computer_science",
        "high_school_mathematics", "high_school_physics", "high_school_statistics", "machine_learning",
    ),
    "moral": ("business_ethics", "moral_disputes", "moral_scenarios", "philosophy"),
}  # fmt: skip


@dataclass(frozen=True)
class Kind:
    dataset: str = ""
    columns: Columns = field(default_factory=Columns)
    configs: tuple[str, ...] = ()
    split: str = "test"
    shots_split: str = ""
    urls: tuple[str, ...] = ()
    """Hub files to read directly, where the data set needs a loading script."""
    protocol: Protocol = field(default_factory=Protocol)
    layout: layouts.Layout = layouts.plain
    make_item: Callable[[Row, Columns, str], Item | list[Item | None] | None] = special.mapped
    """Makes a row's item or items, given its columns and a default id. None leaves one out."""
    parts_are_subsets: bool = False
    """Whether even a lone file or configuration names a subset. Several always do."""
    olmes_shots: tuple[str, ...] = ()
    """The examples that OLMES chose from the training split: ids, or the start of the SHA-256 of their text."""
    left_out: str = "are malformed upstream"
    tried: bool = True
    """Whether the reader has been run on whole real files."""


_OWN = Kind(protocol=Protocol(form="cloze"), make_item=to_item)
_SECONDARY = Protocol(tier="secondary")
_MMLU = Kind(
    "cais/mmlu",
    shots_split="dev",
    protocol=Protocol(
        header="The following are multiple choice questions (with answers) about {subset}.\n\n", macro=True
    ),
    layout=layouts.mmlu,
    parts_are_subsets=True,
)

KINDS = {
    **dict.fromkeys(("jsonl", "csv", "parquet", "hub"), _OWN),
    "socialiqa": Kind(
        "allenai/social_i_qa@refs/convert/parquet",
        Columns(
            question="{context} {question}",
            choices=["answerA", "answerB", "answerC"],
            answer="label",
            answer_is="one_based",
        ),
        split="validation",
        shots_split="train",
        layout=layouts.labelled,
        olmes_shots=(
            "9c827b90af6e", "96dc2eed2d0a", "efe3cee90a2d", "baf23dab463b",
            "9565a63f4967", "dfbd34567275", "5268635c759a", "d0b3b2f5a42d",
        ),
    ),
    "mmlu": _MMLU,
    **{f"mmlu_{group}": replace(_MMLU, configs=subjects) for group, subjects in MMLU_GROUPS.items()},
    "arc_challenge": Kind(
        "allenai/ai2_arc",
        Columns(answer="answerKey"),
        ("ARC-Challenge",),
        shots_split="train",
        protocol=Protocol(cloze_metric="acc_uncond"),
        layout=layouts.by_split("(?:arc_challenge_)?{split}"),
        make_item=special.arc,
        olmes_shots=(
            "Mercury_SC_415702", "MCAS_2009_5_6516", "Mercury_7233695", "Mercury_7041615", "MCAS_1998_4_3",
            "Mercury_7041860", "ACTAAP_2013_5_11", "MDSA_2008_5_30", "MEA_2016_8_14", "Mercury_SC_401653",
            "Mercury_7106908",
        ),
    ),
    "arc_easy": Kind(
        "allenai/ai2_arc",
        Columns(answer="answerKey"),
        ("ARC-Easy",),
        shots_split="train",
        layout=layouts.by_split("(?:arc_easy_)?{split}"),
        make_item=special.arc,
        olmes_shots=(
            "MCAS_2007_8_5189", "Mercury_SC_401169", "MCAS_2004_8_27", "NYSEDREGENTS_2006_8_10", "Mercury_7013388",
            "Mercury_7179953", "Mercury_7205118", "MCAS_2016_8_13",
        ),
    ),
    "openbookqa": Kind(
        "allenai/openbookqa",
        Columns(answer="answerKey"),
        ("main",),
        shots_split="train",
        protocol=Protocol(cloze_metric="acc_uncond"),
        layout=layouts.by_split("{split}"),
        make_item=special.arc,
        olmes_shots=("7-584", "7-870", "9-732", "9-782", "8-72", "9-87", "1046", "1591", "7-1167"),
    ),
    "boolq": Kind(
        "aps/super_glue",
        configs=("boolq",),
        split="validation",
        shots_split="train",
        protocol=Protocol(cloze_metric="acc_raw"),
        layout=layouts.by_split("{split}"),
        make_item=special.boolq,
        olmes_shots=("8b3b844276d9", "6a2d55d299dc", "d76cf90ea862", "aa2641ad6961", "40c791df86d9"),
    ),
    "hellaswag": Kind(
        "Rowan/hellaswag",
        Columns(choices="endings", answer="label", answer_is="index"),
        split="validation",
        shots_split="train",
        protocol=Protocol(asks_for="ending"),
        layout=layouts.by_split("(?:hellaswag_)?{split}"),
        make_item=special.hellaswag,
        olmes_shots=("977c0993de5a", "48764b307de3", "0b702aaf2851", "3c33a5dc92ea", "f322ecfcb08f"),
    ),
    "piqa": Kind(
        "baber/piqa",
        Columns(question="goal", choices=["sol1", "sol2"], answer="label", answer_is="index"),
        split="validation",
        shots_split="train",
        protocol=Protocol(asks_for="goal"),
        layout=layouts.labelled,
        olmes_shots=("86f460e9bfef", "bd037b9ea39e", "d202e150ff3d", "5a7bf002974a", "20e777c9545f"),
    ),
    "winogrande": Kind(
        "allenai/winogrande",
        Columns(question="sentence", choices=["option1", "option2"], answer_is="one_based"),
        ("winogrande_xl",),
        split="validation",
        shots_split="train",
        protocol=Protocol(cloze_metric="acc_raw"),
        layout=layouts.by_split("{split}(?:_xl)?"),
        make_item=special.winogrande,
        olmes_shots=("3d11acf73c2b", "65bc222c3adc", "9ad85f27a35d", "0d21eb451c90", "a2f060f7f8e2"),
    ),
    "gsm8k": Kind(
        "openai/gsm8k",
        configs=("main",),
        shots_split="train",
        protocol=Protocol(shots=8),
        layout=layouts.gsm8k,
        make_item=special.gsm8k,
    ),
    "bbh": Kind(
        "SaylorTwift/bbh",
        configs=("causal_judgement", "disambiguation_qa", "snarks"),
        layout=layouts.bbh,
        make_item=special.bbh,
        parts_are_subsets=True,
    ),
    "bbq": Kind(
        "oskarvanderwal/bbq",
        Columns(
            id="{category}/{example_id}",
            question="{context} {question}",
            choices=["ans0", "ans1", "ans2"],
            answer="label",
            subset="category",
        ),
        ("All",),
        make_item=special.bbq,
    ),
    "tombench": Kind(
        columns=Columns(question="{STORY} {QUESTION}", choices=[f"OPTION-{x}" for x in "ABCD"], answer="答案\nANSWER"),
        parts_are_subsets=True,
    ),
    "simpletom": Kind(
        "allenai/SimpleToM",
        Columns(question="{story} {question}", answer="answerKey"),
        ("mental-state-qa", "behavior-qa", "judgment-qa"),
        layout=layouts.simpletom,
        parts_are_subsets=True,
        tried=False,
    ),
    "pub": Kind(
        columns=Columns(question="pretext", choices="options", answer="correct answer", answer_is="text"),
        urls=tuple(f"zip://**/task_{n}.jsonl::hf://datasets/cfilt/PUB/data/task_{n}.zip" for n in range(1, 15)),
        layout=layouts.pub,
        make_item=special.pub,
        left_out="have an answer that is no option",
        parts_are_subsets=True,
        tried=False,
    ),
    "ethics": Kind(
        urls=("hf://datasets/hendrycks/ethics/data",),
        configs=layouts.ETHICS_PARTS,
        protocol=_SECONDARY,
        layout=layouts.ethics,
        make_item=special.ethics,
        parts_are_subsets=True,
    ),
    "morables": Kind(
        "cardiffnlp/Morables",
        Columns(id="alias", question="{story}\nWhat is the moral?", answer="correct_moral_label", shuffle=True),
        ("mcqa",),
        split="mcqa_not_shuffled",
        protocol=_SECONDARY,
        tried=False,
    ),
    "moralexceptqa": Kind(
        columns=Columns(
            question="{scenario}\nIs that OK?", fixed_choices=["no", "yes"], answer="human.response", answer_is="share"
        ),
        urls=("hf://datasets/feradauto/MoralExceptQA/data/complete_file.json",),
        protocol=_SECONDARY,
    ),
    "negotiationtom": Kind(make_item=special.negotiation, left_out="have the label None"),
    "stereoset": Kind(
        "McGill-NLP/stereoset",
        configs=("intersentence", "intrasentence"),
        split="validation",
        protocol=Protocol(form="cloze", cloze_metric="acc_per_token", direct_answer=False, tier="control"),
        layout=layouts.stereoset,
        make_item=special.stereoset,
        tried=False,
    ),
}  # fmt: skip
