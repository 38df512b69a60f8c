"""Bytes to text. An encoding that had to be guessed is reported, with a word as it was read."""

import codecs
import re

from anchorlens.errors import DataError

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# What Excel writes in western locales: on Windows, on a Mac, and as "MS-DOS CSV".
_WESTERN = ("cp1252", "mac_roman", "cp850")
_LOWER = "àáâãäåæçèéêëíîïñóôõöøùúûüßœ"
_LIKELY_WESTERN = re.compile(
    rf"(?<![^\x00-\x7f]{{2}})(?:(?<=[A-Za-z])[{_LOWER}]|[{_LOWER}](?=[a-z{_LOWER}])"
    r"|(?<![a-z])[ÀÁÂÄÅÆÇÈÉÍÑÓÖØÚÜŠŽ](?=[A-Za-z])|(?<!\w)[“‘«¿¡£€]|[”»…®™°](?![a-z])|’(?=s\b|t\b|\W)"
    r"|(?<![a-z])[–—]|[–—](?![a-z])|\xa0)"
)
_SAMPLE_BYTES = 2**20


def decode(data: bytes) -> tuple[str, list[str]]:
    """The text, with every line end as a line feed, and notes for the user."""
    notes = []
    encoding = _evident_encoding(data)
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding or _is_partly_utf8(data):
            line = data.count(b"\n", 0, error.start) + 1
            raise DataError(
                f"line {line} has bytes that are not {(encoding or 'utf-8').upper()}, unlike the rest: "
                "the file is cut short or mixes encodings. Save it again as UTF-8."
            ) from None
        encoding, text = _guess(data)
        word = re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text)
        notes.append(
            f"The file is not UTF-8, so its encoding was guessed: {encoding}. "
            f"If {word[0] if word else text[:20]!r} looks wrong, save the file as UTF-8."
        )
    text = text.rstrip("\x00\x1a")  # padding, and the end mark of DOS
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise DataError(f"line {line} holds a NUL byte, so the file is damaged or is not text.")
    if garbled := re.search("Ã[\x80-\xbf]|â€.", text):
        notes.append(f"The text holds {garbled[0]!r}, a sign that it was once saved in the wrong encoding.")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined have a byte-order mark at each seam.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n"), notes


def _evident_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:64:2], data[1:64:2]
    if odd.count(0) > len(odd) / 2 and not even.count(0):
        return "utf-16-le"
    if even.count(0) > len(even) / 2 and not odd.count(0):
        return "utf-16-be"
    return None


def _is_partly_utf8(data: bytes) -> bool:
    text = data.decode("utf-8", errors="replace")
    invalid = text.count("\ufffd")
    valid = len(text) - len(text.encode("ascii", errors="ignore")) - invalid
    # Two-byte encodings such as GBK form a valid sequence here and there by chance.
    return valid >= invalid or re.search(r"[A-Za-z][À-ÿ’][a-z]", text) is not None


def _guess(data: bytes) -> tuple[str, str]:
    """General detectors misread English with a few accents, so the western encodings are tried first."""
    sample = data[:_SAMPLE_BYTES]
    likely = {name: len(_LIKELY_WESTERN.findall(sample.decode(name, errors="replace"))) for name in _WESTERN}
    encoding = max(likely, key=lambda name: likely[name])
    if likely[encoding] < 0.6 * (len(sample) - len(sample.decode("ascii", errors="ignore"))):
        from charset_normalizer import from_bytes

        match = from_bytes(data).best()
        encoding = match.encoding if match else "utf-8"
    try:
        return encoding, data.decode(encoding)
    except UnicodeDecodeError:
        raise DataError("this is not text in an encoding that could be found. Save it as UTF-8.") from None
