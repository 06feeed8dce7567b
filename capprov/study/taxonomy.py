"""Topics, formats and the bins they make."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from capprov.messages import CapprovError, suggest


@dataclass(frozen=True)
class Label:
    slug: str
    name: str
    aliases: tuple[str, ...] = ()


_SEPARATOR = r"""[-\s_.,:;/\\'"‘-‟«»()\[\]{}、。・\u200b-\u200f\ufeff]"""
_PUNCTUATION = re.compile(
    rf"""(  # The group holds the separators that tell two labels apart.
        (?<=\d) {_SEPARATOR}+ (?=\d)        # 1.5, Grade 1-2
        | (?<![^\s_(\[<=>:]) [-.]+ (?=\w)   # -1, .5, .NET
        | -+$ | ^\w+ ['"]+$                 # A-, A'
        | \[ (?=-?\d) | (?<=\d) \]          # [0, 5) and (0, 5]
    ) | {_SEPARATOR}""",
    re.VERBOSE,
)


def _without_case(text: str) -> str:
    """Full-width and half-width letters become the usual ones. Accents and raised digits stay."""
    text = re.sub("[\uff00-\uffef]+", lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
    return unicodedata.normalize("NFC", text.strip().casefold()).removeprefix("__label__")


def _without_separators(text: str) -> str:
    """Only what stands between words is dropped, so every letter, mark and symbol counts."""
    text = re.sub("[\u2010-\u2015\u2212]", "-", _without_case(text)).replace("&", "and")
    text = re.sub(r"(?<=\d)\s+(?=\d)", "_", text)
    return "".join(_PUNCTUATION.sub(r"\1", text).split())


# From strict to loose. The first that fits one label decides.
_SPELLINGS: tuple[Callable[[str], str], ...] = (str, _without_case, _without_separators)


@dataclass(frozen=True)
class Axis:
    name: str
    labels: tuple[Label, ...]

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def slugs(self) -> list[str]:
        return [label.slug for label in self.labels]

    @cached_property
    def _positions(self) -> list[dict[str, set[int]]]:
        positions: list[dict[str, set[int]]] = [{} for _ in _SPELLINGS]
        for spell, known in zip(_SPELLINGS, positions, strict=True):
            for position, label in enumerate(self.labels):
                for text in (*label.aliases, label.name, label.slug):
                    known.setdefault(spell(text) or text, set()).add(position)
        return positions

    def find(self, text: str) -> int | None:
        """The position of a label in any spelling, or None if the text fits no label or several."""
        for spell, known in zip(_SPELLINGS, self._positions, strict=True):
            if len(found := known.get(spell(text), ())) == 1:
                return min(found)
        return None

    def index(self, text: str) -> int:
        position = self.find(text)
        if position is None:
            raise CapprovError(f"unknown {self.name} {text!r}. {suggest(text, self.slugs)}")
        return position


@dataclass(frozen=True)
class Taxonomy:
    """A taxonomy with a single axis has one label on the other."""

    topics: Axis
    formats: Axis

    @property
    def size(self) -> int:
        return len(self.topics) * len(self.formats)

    @property
    def bins(self) -> list[tuple[str, str]]:
        """The topic and format slugs of each bin; bin_id is the position plus one."""
        return [(topic, format) for topic in self.topics.slugs for format in self.formats.slugs]


# WebOrganizer's labels (Wettig et al. 2025), in the order that gives the paper's bin ids.
_TOPICS = (
    Label("software", "Software"),
    Label("software_development", "Software Dev.", ("Software Development",)),
    # The last alias is Dolma3's misspelling.
    Label("electronics_and_hardware", "Hardware", ("Electronics & Hardware", "electronics_and_hardare")),
    Label("science_math_and_technology", "Science & Tech.", ("Science, Math & Technology",)),
    Label("entertainment", "Entertainment"),
    Label("games", "Games"),
    Label("literature", "Literature"),
    Label("art_and_design", "Art & Design"),
    Label("fashion_and_beauty", "Fashion & Beauty"),
    Label("food_and_dining", "Food & Dining"),
    Label("home_and_hobbies", "Home & Hobbies"),
    Label("sports_and_fitness", "Sports & Fitness"),
    Label("social_life", "Social Life"),
    Label("education_and_jobs", "Education & Jobs"),
    Label("religion", "Religion"),
    Label("politics", "Politics"),
    Label("finance_and_business", "Finance & Business"),
    Label("industrial", "Industrial"),
    Label("transportation", "Transportation"),
    Label("health", "Health"),
    Label("travel_and_tourism", "Travel", ("Travel & Tourism",)),
    Label("history_and_geography", "History", ("History & Geography",)),
    Label("crime_and_law", "Crime & Law"),
    Label("adult_content", "Adult", ("Adult Content",)),
)
_FORMATS = (
    Label("academic_writing", "Academic Writing"),
    Label("nonfiction_writing", "Nonfiction Writing"),
    Label("creative_writing", "Creative Writing"),
    Label("personal_blog", "Personal Blog"),
    Label("news_article", "News Article"),
    Label("news_org", "News (Org.)", ("Organizational Announcement",)),
    Label("audio_transcript", "Audio Transcript", ("Transcript / Interview",)),
    Label("knowledge_article", "Knowledge Article"),
    Label("faq", "FAQ", ("FAQs",)),
    Label("q_a_forum", "Q&A Forum"),
    Label("tutorial", "Tutorial", ("Tutorial / How-To Guide",)),
    Label("documentation", "Documentation", ("Technical Writing",)),
    Label("structured_data", "Structured Data"),
    Label("content_listing", "Content Listing"),
    Label("listicle", "Listicle"),
    Label("product_page", "Product Page"),
    Label("user_review", "User Review", ("User Reviews",)),
    Label("customer_support", "Customer Support", ("Customer Support Page",)),
    Label("spam_ads", "Spam / Ads"),
    Label("about_org", "About (Org.)", ("Organizational About Page",)),
    Label("about_pers", "About (Pers.)", ("Personal About Page",)),
    Label("legal_notices", "Legal Notices"),
    Label("comment_section", "Comment Section", ("Discussion Forum / Comment Section",)),
    Label("truncated", "Truncated", ("Incomplete Content",)),
)
WEB_ORGANIZER = Taxonomy(Axis("topic", _TOPICS), Axis("format", _FORMATS))
_CLASSIFIER_ORDER = {
    "topic": """adult_content art_and_design software_development crime_and_law education_and_jobs
        electronics_and_hardware entertainment social_life fashion_and_beauty finance_and_business food_and_dining games
        health history_and_geography home_and_hobbies industrial literature politics religion
        science_math_and_technology software sports_and_fitness transportation travel_and_tourism""",
    "format": """academic_writing content_listing creative_writing customer_support comment_section faq truncated
        knowledge_article legal_notices listicle news_article nonfiction_writing about_org news_org about_pers
        personal_blog product_page q_a_forum spam_ads structured_data documentation audio_transcript tutorial
        user_review""",
}
CLASSIFIER_ORDER = {axis: slugs.split() for axis, slugs in _CLASSIFIER_ORDER.items()}
"""The same labels by the class ids of WebOrganizer's classifiers."""
