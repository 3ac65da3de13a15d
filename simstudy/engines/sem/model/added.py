"""The lines that `add` puts after a preset's own. A preset is written out once for each group."""

from collections.abc import Sequence

from simstudy.core.errors import InputError, located
from simstudy.engines.sem.settings import AddedLines
from simstudy.models.lavaan.syntax.groups import in_groups
from simstudy.models.lavaan.syntax.modifiers import EXTENSIONS
from simstudy.models.lavaan.syntax.parameters import LEVELS, Parameter, Syntax
from simstudy.models.lavaan.syntax.parser import parse, tidy
from simstudy.models.lavaan.syntax.statements import OPERATOR, statements, unquoted
from simstudy.models.lavaan.syntax.writer import group_blocks, level_blocks, stated_line

Levels = list[list[str]]  # the lines of each level


def _is_formula(line: str) -> bool:
    """Tell a definition or a constraint, which belongs to no level or group."""
    operator = OPERATOR.search(unquoted(line))
    return operator is not None and operator[0] in (":=", "==", "<", "<=", ">", ">=")


class Added:
    def __init__(self, given: AddedLines) -> None:
        self._formulas: list[str] = []
        self._lines: dict[str, list[str]] = {}
        self._syntax: dict[str, Syntax] = {}
        for level, text in given.stated().items():
            found = statements(tidy(text))
            if any(statement.is_heading for statement in found):
                raise InputError(f"add.{level} has a 'level:' or 'group:' line. Remove it.")
            self._formulas += [own.text for own in found if _is_formula(own.text)]
            if lines := [own.text for own in found if not _is_formula(own.text)]:
                self._lines[level] = lines
                with located(f"add.{level}: "):
                    self._syntax[level] = parse("\n".join(lines), frozenset(EXTENSIONS))

    @property
    def rows(self) -> list[Parameter]:
        return [row for syntax in self._syntax.values() for row in syntax.parameters]

    def _of_group(self, level: str, labels: tuple[str, ...], index: int) -> list[str]:
        """Return a level's lines, with this group's entry in place of each c()."""
        syntax = self._syntax.get(level)
        if not (syntax and any(row.by_group for row in syntax.parameters)):
            return self._lines.get(level, [])
        with located(f"add.{level}: "):
            return [stated_line(row) for row in in_groups(syntax, labels)[index]]

    def after(
        self, groups: Sequence[Levels], labels: tuple[str, ...], defined: Sequence[str] = ()
    ) -> str:
        """Return the syntax of a preset with these lines. Without labels there is one group."""
        for level in self._lines.keys() - LEVELS[: len(groups[0])]:
            raise InputError(f"add.{level} needs a further level. Remove it.")
        texts = []
        for index, blocks in enumerate(groups):
            pairs = zip(blocks, LEVELS, strict=False)
            levels = [own + self._of_group(level, labels, index) for own, level in pairs]
            texts.append(level_blocks(levels))
        return "\n".join([group_blocks(labels, texts), *defined, *self._formulas])
