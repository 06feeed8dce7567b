"""What Dolma3's folder names say."""

import re

_FOLDER = re.compile(r"(?:common_crawl|olmocr_science_pdfs)-([a-z_]+)(?:-\d{4}|-part\d+)?")


def folder_topic(path: str) -> str | None:
    """None for the code, maths, arXiv and Wikipedia folders, which have no topic."""
    match = _FOLDER.fullmatch(path.split("/")[-2])
    return match[1] if match else None
