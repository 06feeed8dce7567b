"""Shows the first document as the model will see it, so that a wrong field is plain before any work."""

from capprov.corpus.contents import Content, TextFields
from capprov.corpus.rendering import Renderer, TemplateRefusal
from capprov.files.tokenized import Tokenized
from capprov.messages import console

_SHOWN_CHARS = 600


def show_document(content: Content, fields: TextFields, renderer: Renderer) -> bool:
    """Gives the study's `corpus.chat_template`, which is false if the template refuses the document."""
    chat_template, form = True, ""
    if not content.is_structured:
        text = content.utf8.decode()
    else:
        try:
            text = (renderer.for_model if renderer.has_model else renderer.readable)(content.utf8)
        except TemplateRefusal as error:
            console.print(f"warning: {error} This study does so.")
            chat_template, text = False, renderer.readable(content.utf8)
        if isinstance(text, Tokenized):
            form = f", in {len(text.ids):,} tokens"
            form += "" if text.trained is None else f", of which {text.trained.sum():,} carry loss"
    console.print(f"The first document ({fields.named}) as the model will see it{form}:")
    console.print("\n".join(f"  | {line}" for line in text[:_SHOWN_CHARS].split("\n")))
    if len(text) > _SHOWN_CHARS:
        console.print(f"  and {len(text) - _SHOWN_CHARS:,} more characters.")
    return chat_template
