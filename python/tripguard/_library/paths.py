"""Abbreviates the paths of a deep walk, whose total length would be quadratic in its depth."""

_LONGEST = 100
_MARK = "\0path "


class Abbreviations:
    """Replaces a long path by a numbered marker, with which the paths below it then begin."""

    def __init__(self) -> None:
        self._paths: dict[str, str] = {}

    def shorten(self, path: str) -> str:
        if len(path) <= _LONGEST:
            return path
        short = f"{_MARK}{len(self._paths):010}"
        self._paths[short] = path
        return short

    def spell_out(self, path: str) -> str:
        tails, width = [], len(_MARK) + 10
        while (short := path[:width]) in self._paths:
            tails.append(path[width:])
            path = self._paths[short]
        return path + "".join(reversed(tails))
