"""The chat template in which a pipeline wraps each prompt for Qwen."""

import re

import jinja2

from publisher.errors import SourceError
from publisher.sources.formats.config_files import read_text
from publisher.sources.locations.places import Place

FILE = "chat_template.jinja"
# transformers' own tag, which only marks text.
_MARKING = re.compile(r"{%-? *(end)?generation *-?%}")


def read_chat_template(folder: Place, configured: object) -> str:
    """That of the tokenizer in the folder. A file of its own counts before the `configured` one."""
    file = folder / FILE
    if isinstance(configured, list):
        named = (each for each in configured if isinstance(each, dict) and each.get("name") == "default")
        configured = next(named, {}).get("template")
    template = read_text(file).decode(errors="replace") if file.is_file() else configured
    if not isinstance(template, str) or "messages" not in template:
        raise SourceError(
            f"{folder} has no chat template, in which the pipeline wraps every prompt. Copy {FILE} or "
            "tokenizer_config.json from the model's own repository."
        )
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_MARKING.sub("", template))
    except (jinja2.TemplateSyntaxError, RecursionError) as error:
        problem = str(error).partition(".")[0][:100]
        raise SourceError(f"The chat template of {folder} is damaged: {problem}. Copy it again.") from None
    return template
