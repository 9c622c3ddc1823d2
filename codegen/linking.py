"""Cut a kernel's source into parts that Triton can lay out at the same time, and join the results.

Triton spends most of its time choosing layouts, for one function after another. A function that is not inlined gets
the same layouts whatever the others hold. So each part is the whole kernel with all but a few of them left empty.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

SHORTEST_SOURCE = 8000  # characters; Triton takes about 0.3 s for these

_CALLED = re.compile(r"(@triton\.jit\(noinline=True\)\ndef (\w+)\(.*\n)((?:(?: .*)?\n)+)")
_LAID_OUT = re.compile(r"^  tt\.func private @\S*?(group\d+)_.*?^  }\n", re.MULTILINE | re.DOTALL)
_ALIAS = re.compile(r"^(#\w+) = .*\n", re.MULTILINE)


def cut(source: str, most: int) -> list[tuple[str, list[str]]]:
    """At most so many parts, the longest first: their source, and the functions that they hold."""
    lengths = {name: len(body) for _, name, body in _CALLED.findall(source)}
    # The passes for matrix products look at the whole module.
    if len(source) < SHORTEST_SOURCE or "tl.dot" in source or min(len(lengths), most) < 2:
        return []
    parts: list[list[str]] = [[] for _ in range(min(len(lengths), most))]
    for name in sorted(lengths, key=lambda name: -lengths[name]):
        min(parts, key=lambda names: sum(map(lengths.__getitem__, names))).append(name)

    def keeping(names: list[str]) -> str:
        return _CALLED.sub(lambda found: found[0] if found[2] in names else f"{found[1]}    pass\n\n\n", source)

    return [(keeping(names), names) for names in parts]


def link(modules: Sequence[tuple[str, list[str]]]) -> str:
    """One module of Triton's GPU dialect, from those of the parts and the functions that each holds."""
    aliases, functions = [], dict[str, str]()
    for number, (module, names) in enumerate(modules):
        # Each module numbers its layouts from zero.
        for alias in _ALIAS.findall(module):
            module = re.sub(rf"{alias}(?![\w.])", f"{alias}_of{number}", module)
        aliases += [found[0] for found in _ALIAS.finditer(module)]
        functions |= {found[1]: found[0] for found in _LAID_OUT.finditer(module) if found[1] in names}
    if missing := {name for _, names in modules for name in names} - functions.keys():
        raise RuntimeError(f"this version of Triton does not print the functions {sorted(missing)} as stp expects")
    return "".join(aliases) + _LAID_OUT.sub(lambda found: functions[found[1]], _ALIAS.sub("", module))
