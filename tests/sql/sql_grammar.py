"""Random SQL from the rules in queries.grammar.

A rule is a line `name:`, then its alternatives, indented, one a line; a deeper line continues the
one before. In an alternative, `{name}` stands for another rule, `{}` for nothing, and `{1..9}` for an
integer, ends included. `3* ` in front makes it three times as likely. Deep in an expansion only
first alternatives are taken, so those must not lead back to their rule.
"""

import re
from pathlib import Path
from random import Random

# Small queries make a disagreement easy to place.
MAX_DEPTH = 2


class Grammar:
    def __init__(self) -> None:
        text = Path(__file__).with_name("queries.grammar").read_text(encoding="utf-8")
        self.rules: dict[str, list[str]] = {"": [""]}
        for line in re.sub(r"\n {8,}", " ", text).splitlines():
            if not line or line.lstrip().startswith("#"):
                continue
            if not line.startswith(" "):
                name = line.removesuffix(":")
                assert name not in self.rules, f"{name} is defined twice"
                self.rules[name] = []
            elif weighted := re.fullmatch(r" +(\d+)\* (.*)", line):
                self.rules[name] += [weighted[2]] * int(weighted[1])
            else:
                self.rules[name].append(line.strip())

    def generate(self, rule: str, rng: Random, depth: int = 0) -> str:
        """`depth` counts the rules above that refer to themselves."""
        if ".." in rule:
            return str(rng.randint(*map(int, rule.split(".."))))
        alternatives = self.rules[rule]
        is_recursive = any(f"{{{rule}}}" in it for it in alternatives)
        is_deep = is_recursive and depth >= MAX_DEPTH
        chosen = alternatives[0] if is_deep else rng.choice(alternatives)
        inner = depth + is_recursive
        return re.sub(r"\{([\w.-]*)\}", lambda it: self.generate(it[1], rng, inner), chosen)
