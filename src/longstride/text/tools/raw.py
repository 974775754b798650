"""Values for the formats whose strings are raw text up to a delimiter, with no escapes."""

import json
from collections.abc import Sequence

from longstride.text.grammars.cases import Case, Constants, String
from longstride.text.grammars.embedding import embed
from longstride.text.grammars.values import Values
from longstride.text.schemas import SchemaError
from longstride.text.tools.parser import WORDS
from longstride.text.workarounds.lark import ANY, either, literal
from longstride.text.workarounds.regexes import searching


class PythonWords(Values):
    """Allows Python's names for true, false and null beside JSON's."""

    def spellings(self, constant: object) -> list[str]:
        text = json.dumps(constant)
        return [word for word, meaning in WORDS.items() if meaning == text] or [text]


class RawValues(PythonWords):
    delimiter: str

    def raw_strings(self, cases: Sequence[Case], taken: Sequence[str] = ()) -> str:
        """The strings of `cases`, and then the delimiter. Texts that match any of `taken` are left out."""
        options = []
        for case in cases:
            if isinstance(case, String) and case.grammar:
                return embed(self.lark, case.grammar, self.delimiter)
            try:
                options.append(self._texts(case))
            except SchemaError:
                if self.strict:
                    raise
                options.append(ANY)
        return self.lark.until(either(options) + (f" & ~{either(taken)}" if taken else ""), self.delimiter)

    def _texts(self, case: Case) -> str:
        if isinstance(case, String):
            length = f"/(?s:.{{{case.least},{'' if case.most is None else case.most}}})/"
            return " & ".join([length, *map(searching, case.patterns)])
        assert isinstance(case, Constants)
        if any(self.delimiter in str(value) for value in case.values):
            raise SchemaError(
                f"a value of its 'enum' or 'const' holds {self.delimiter!r}, which ends a string"
            )
        return either(literal(str(value)) for value in case.values)
