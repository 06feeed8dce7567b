"""The report's sections in order, and the single HTML page that holds them with all that they need."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files

import jinja2
import vl_convert
from markupsafe import Markup

from capprov.report.comparison import comparison_section
from capprov.report.confounds import confounds_section
from capprov.report.contrasts import contrasts_section
from capprov.report.corpus import corpus_section, scope_text
from capprov.report.documents import cell_documents, documents_section
from capprov.report.forgetting import verdict_summary
from capprov.report.lexical import lexical_section
from capprov.report.maps import maps_section
from capprov.report.mixtures import mixtures_section
from capprov.report.probes import probes_section
from capprov.report.recipe import public_location, recipe_section
from capprov.report.regions import LISTED
from capprov.report.sections import Figure, Folded, ReportInputs, Section, flattened, is_shown
from capprov.report.style import Spec, figure_spec
from capprov.report.trust import trust_section
from capprov.report.unlearning import unlearning_section
from capprov.report.verdicts import Verdict
from capprov.report.wording import count, grade, number


def build_sections(inputs: ReportInputs, addresses: Sequence[Sequence[str]] = ()) -> list[Section]:
    study = inputs.study
    sections = [
        maps_section(inputs),
        documents_section(inputs),
        trust_section(inputs),
        confounds_section(inputs),
        *([unlearning_section(inputs, *verdict_summary(inputs))] if study.unlearning else []),
        *([mixtures_section(inputs)] if study.mixtures else []),
        *([comparison_section(inputs)] if study.report.compare_with else []),
        contrasts_section(inputs),
        probes_section(inputs),
        lexical_section(inputs),
        corpus_section(inputs),
        recipe_section(inputs, addresses),
    ]
    return inputs.reworded(sections)


def figures_of(sections: Iterable[Section]) -> list[Figure]:
    return [block for block in flattened(sections) if isinstance(block, Figure)]


def figure_specs(inputs: ReportInputs, sections: Sequence[Section]) -> dict[str, Spec]:
    figures = figures_of(sections)
    specs = {figure.name: figure_spec(figure, inputs.notices, inputs.warnings) for figure in figures}
    if len(specs) < len(figures):
        raise RuntimeError(f"two figures share a name: {[figure.name for figure in figures]}")
    return specs


def _byline(inputs: ReportInputs) -> str:
    study = inputs.study
    sizes = [row["doc_count"] for row in inputs.rows("bin_matrices", benchmark=next(iter(study.benchmarks)))]
    parts = [
        f"Model {public_location(study.model_names['documents'])}" if not study.example else "A small generated model",
        inputs.say(f"{count(sum(sizes), 'document')} in {count(sum(size > 0 for size in sizes), 'bin')}"),
        count(len(study.benchmarks), "benchmark"),
        *([count(len(study.probes), "probe")] if study.probes else []),
    ]
    return " · ".join(parts)


def _script(source: str) -> Markup:
    """For our own scripts and libraries only: users' text goes in as JSON."""
    return Markup(re.sub(r"<(?=/script|!--)", r"\\x3C", source, flags=re.IGNORECASE))


@cache
def _vega() -> Markup:
    return _script(vl_convert.javascript_bundle())  # type: ignore[call-arg]  # its stub lacks the default


def render_page(
    inputs: ReportInputs, verdicts: Sequence[Verdict], sections: Sequence[Section], specs: dict[str, Spec]
) -> str:
    assets = files("capprov.report") / "assets"
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False, "ensure_ascii": False}
    environment.filters |= {"kind": lambda block: type(block).__name__, "grade": grade, "number": number}
    environment.tests["shown"] = is_shown
    drill_down = cell_documents(inputs)
    return environment.from_string((assets / "report.html").read_text(encoding="utf-8")).render(
        title=inputs.study.name,
        byline=_byline(inputs),
        notices=inputs.notices,
        sections=sections,
        verdicts=verdicts,
        listed=LISTED,
        scope=scope_text(inputs),
        say=inputs.say,
        axes=inputs.axes,
        stem=inputs.stem,
        specs=specs,
        drill_down=drill_down,
        anchors={block.anchor for section in sections for block in section.blocks if isinstance(block, Folded)},
        clickable={cell[0] for cell in drill_down["cells"]},
        include_documents=inputs.study.report.include_documents,
        style=Markup((assets / "report.css").read_text(encoding="utf-8")),
        vega=_vega(),
        script=_script((assets / "report.js").read_text(encoding="utf-8")),
    )
