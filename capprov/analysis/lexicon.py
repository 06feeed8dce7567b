"""Lexical features of an English text. The four proxies are open stand-ins for LIWC's summaries, and are not LIWC."""

import re
from collections import Counter, defaultdict
from functools import cache

_WORD = re.compile(r"[^\W\d_]+(?:'[^\W\d_]+)?")
_CLITICS = {"m": "am", "re": "are", "ve": "have", "ll": "will", "d": "would"}
_IRREGULAR = {"can't": "can", "won't": "will", "shan't": "shall", "ain't": "is", "cannot": "can"}

_CLOSED_CLASSES = {
    "i": "i me my mine myself",
    "we": "we us our ours ourselves",
    "you": "you your yours yourself yourselves",
    "third": "he him his himself she her hers herself they them their theirs themselves",
    "impersonal": "it its itself this that these those who whom whose which what someone anyone everyone somebody "
    "anybody everybody something anything everything",
    "article": "a an the",
    "preposition": "about above across after against along among around at before behind below beneath beside between "
    "beyond by despite down during except for from in inside into near of off on onto out outside over through "
    "throughout to toward towards under until up upon via with within without",
    "auxiliary": "am is are was were be been being have has had having do does did will would shall should can could "
    "may might must",
    "conjunction": "and but or nor so yet because although though while whereas if unless since when whether as",
    "adverb": "very really just too quite rather so also even still already almost only here there now then again "
    "ever soon actually basically",
    "negation": "no not never none nobody nothing neither nowhere",
    "tentative": "maybe perhaps possibly probably guess seem seems seemed might unsure somewhat apparently",
    "differentiation": "but except without unless whereas however instead although else rather than",
    "mental_state": "think thinks thought thinking believe believes believed belief know knows knew knowing want wants "
    "wanted feel feels felt feeling feelings hope hopes hoped wish wishes wished wonder wonders wondered understand "
    "understands understood realize realized realise realised remember remembers remembered forget forgot imagine "
    "imagined expect expects expected intend intends intended decide decides decided suppose doubt suspect guess "
    "assume assumed pretend pretended worry worried prefer prefers",
}
EMPATH_COMPOSITES = {
    "dialogue": ("speaking", "listen", "communication", "messaging"),
    "social": ("friends", "family", "children", "party", "meeting", "help", "trust", "politeness", "sympathy"),
    "positive": ("positive_emotion", "joy", "love", "affection", "cheerfulness", "optimism", "contentment"),
    "negative": ("negative_emotion", "sadness", "anger", "fear", "disgust", "shame", "nervousness"),
    "motion": ("movement",),
}


@cache
def _classes() -> dict[str, set[str]]:
    """Each word's classes. A word counts once in a composite, however many of its categories list it."""
    from empath import Empath

    categories = Empath().cats  # read from the package's own file
    words = {name: text.split() for name, text in _CLOSED_CLASSES.items()}
    words |= {name: [word for part in parts for word in categories[part]] for name, parts in EMPATH_COMPOSITES.items()}
    words["affect"] = words["positive"] + words["negative"]
    classes = defaultdict(set)
    for name, members in words.items():
        for word in members:
            classes[word].add(name)
    return dict(classes)


def _parts(word: str) -> list[str]:
    """`don't` counts as `do` and `not`, and `we're` as `we` and `are`."""
    if word.endswith("n't") or word in _IRREGULAR:
        return [_IRREGULAR.get(word, word[:-3]), "not"]
    stem, _, clitic = word.partition("'")
    return [stem, _CLITICS[clitic]] if clitic in _CLITICS else [stem]


def lexical_features(text: str) -> dict[str, float]:
    """The number of words, and every other feature per 1,000 words."""
    words, classes = Counter(_WORD.findall(text.lower().replace("’", "'"))), _classes()
    n: Counter[str] = Counter()
    for word, times in words.items():
        for part in _parts(word):
            for name in classes.get(part, ()):
                n[name] += times
    pronouns = n["i"] + n["we"] + n["you"] + n["third"] + n["impersonal"]
    narrative = pronouns + n["auxiliary"] + n["conjunction"] + n["adverb"] + n["negation"]
    counts = {
        "first_person": n["i"] + n["we"],
        "second_person": n["you"],
        "third_person": n["third"],
        "mental_state": n["mental_state"],
        "dialogue": n["dialogue"],
        "social": n["social"],
        "affect": n["affect"],
        "analytic": n["article"] + n["preposition"] - narrative,
        "clout": n["we"] + n["you"] + n["social"] - n["i"] - n["negation"] - n["tentative"],
        "authentic": n["i"] + n["third"] + n["mental_state"] + n["differentiation"] - n["negative"] - n["motion"],
        "tone": n["positive"] - n["negative"],
    }
    return {"words": words.total()} | {name: 1000 * count / max(words.total(), 1) for name, count in counts.items()}
