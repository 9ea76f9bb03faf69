"""What IBM documents bsub to take. Anything else is refused."""

import re
import shlex

from cluster import Refusal, setting

WITH_VALUE = "J Jd q P U G g n R M W We b wa wt w o oo e eo i cwd gpu app sla sp m u L env E Ep a t"
FLAGS = "H x r rn ti hl N Ne B K"
SIZE = r"\d+(\.\d+)?([KMGTPEZ]B?)?"
GPU_KEYS = {
    "num": r"[1-9]\d*(/host|/task)?",
    "mode": "shared|exclusive_process",
    "j_exclusive": "yes|no",
    "mps": "no|(yes|per_socket|per_gpu)(,shared?)?(,nocvd)?",
    "aff": "yes|no",
    "block": "yes|no",
    "gpack": "yes|no",
    "gvendor": "nvidia|amd",
    "gmodel": rf"\w+([-#]{SIZE})?",
    "gmem": SIZE,
    "gtile": r"\d+|!",
    "glink": "yes",
    "mig": r"1(/1)?|2(/[12])?|3(/[123])?|4(/[124])?|7(/[12347])?",
}
SECTIONS = {
    "select": r"[\w\s'=!&|()<>.-]+",
    "rusage": rf"\w+={SIZE}(/host|/task|/job)?([:,]\s*\w+={SIZE}(/host|/task|/job)?)*",
    "span": r"hosts=1|ptile=\d+",
    "affinity": r"(core|thread)\(\d+\)",
    "order": r".+",
}
VALUES = {
    "n": r"[1-9]\d*(,\d+)?",
    "M": SIZE + "!?",
    "W": r"(\d+:)?\d+",
    "wt": r"(\d+:)?\d+",
    "wa": "[A-Z0-9]+",
    "b": r"(\d+:){1,4}\d+",
}
Options = dict[str, list[str]]


def options(words: list[str]) -> tuple[Options, list[str]]:
    """The options, and the words of the command that follow them."""
    found: Options = {}
    while words and words[0].startswith("-"):
        name = words[0][1:]
        if name in FLAGS.split():
            found[name], words = [""], words[1:]
        elif name in WITH_VALUE.split() and len(words) > 1:
            if not re.fullmatch(VALUES.get(name, ".{1,4094}"), words[1], re.DOTALL):
                raise Refusal(f"Bad argument for option -{name}")
            found.setdefault(name, []).append(words[1])
            words = words[2:]
        elif glued := max((known for known in WITH_VALUE.split() if name[:-1].startswith(known)), key=len, default=""):
            words = ["-" + glued, name[len(glued) :], *words[1:]]
        else:
            raise Refusal(f"bsub: illegal option -- {name}")
    return found, words


def directives(script: str) -> Options:
    """Every #BSUB line counts, even after commands, and with blanks around the #."""
    lines = re.findall(r"^[ \t]*#[ \t]*BSUB[ \t]*(-.*)", script, re.MULTILINE)
    return options([word for line in lines for word in shlex.split(line, comments=True)])[0]


def gpu(text: str) -> dict[str, str]:
    syntax = setting("LSB_GPU_NEW_SYNTAX")
    pairs = [pair.partition("=")[::2] for pair in text.split(":") if text != "-"]
    for key, value in pairs:
        is_basic = key in ("num", "mode", "mps", "j_exclusive")
        is_allowed = syntax == "extend" or (syntax == "Y" and is_basic)
        if not is_allowed or not re.fullmatch(GPU_KEYS.get(key, "(?!)"), value):
            raise Refusal(f"Bad GPU requirement syntax: {key}")
    found = dict(pairs)
    if len(found) < len(pairs) or (found.get("gvendor"), found.get("mode")) == ("amd", "exclusive_process"):
        raise Refusal("Bad GPU requirement syntax")
    return found


def requirement(texts: list[str]) -> dict[str, str]:
    merged: dict[str, str] = {}
    for text in texts:
        sections = re.findall(r"(\w+)\[(.*?)\]", text) or [("select", text)]
        if len({name for name, _ in sections}) < len(sections):
            raise Refusal("Error near a duplicate section")
        for name, body in sections:
            if not re.fullmatch(SECTIONS.get(name, "(?!)"), body.strip()):
                raise Refusal(f"Error in {name} section")
            if name in merged and name in ("span", "affinity"):
                raise Refusal("Error near a duplicate section")
            joint = " && " if name == "select" else ":"
            merged[name] = merged[name] + joint + body if name in merged else body
    if re.search("ngpus_(shared|excl)", merged.get("rusage", "")) and setting("LSB_GPU_NEW_SYNTAX") in ("Y", "extend"):
        raise Refusal("ngpus_excl_p cannot be used in the resource requirement section")
    return merged


def array(name: str) -> tuple[str, list[int], int]:
    """The name, the indices and the most elements that run at once."""
    if "[" not in name:
        return name, [0], 1
    parts = re.fullmatch(r"([^\[\]]+)\[([\d,:-]+)\](?:%(\d+))?", name)
    if not parts:
        raise Refusal("Bad job name")
    indices: list[int] = []
    for run in parts[2].split(","):
        span, _, step = run.partition(":")
        first, _, last = span.partition("-")
        indices += range(int(first), int(last or first) + 1, int(step or 1))
    if min(indices, default=0) < 1:
        raise Refusal("Bad job name")
    if max(indices) > int(setting("MAX_JOB_ARRAY_SIZE", "1000")):
        raise Refusal("Job array index too large")
    return parts[1], indices, int(parts[3] or len(indices))


def conditions(text: str) -> list[tuple[str, str]]:
    terms = [
        re.fullmatch(r"(done|ended|exit|started|numexit)\((\d+(?:\[\d+\])?)(,>0)?\)", term.strip())
        for term in text.split("&&")
    ]
    if not all(terms):
        raise Refusal("Dependency condition syntax error")
    return [(term[1], term[2]) for term in terms if term]


def minutes(text: str) -> int:
    hours, _, rest = text.rpartition(":")
    return int(hours or 0) * 60 + int(rest)


def gib(text: str) -> float:
    number = text.rstrip("KMGTB")
    unit = (text[len(number) :] or setting("LSF_UNIT_FOR_LIMITS", "KB"))[0]
    return float(float(number) * 1024 ** ("KMGT".index(unit) - 2))
