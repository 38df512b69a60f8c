"""Whether a tokenizer opens a text with BOS as its makers saved it. TransformerLens makes every tokenizer do so."""

from typing import Any


def adds_bos(tokenizer: Any, revision: str | None) -> bool:
    # Imported late: opening a run folder needs no tokenizer, and these are slow to import.
    from transformers import AutoTokenizer
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    if not _opens_with_bos(tokenizer):
        return False
    source: dict[str, Any] = {"revision": revision, "local_files_only": True, "trust_remote_code": False}
    try:
        stated = get_tokenizer_config(tokenizer.name_or_path, **source).get("add_bos_token")
        if stated:
            return True
        return _opens_with_bos(AutoTokenizer.from_pretrained(tokenizer.name_or_path, **source))
    except (OSError, ValueError):  # it has no files; TransformerLens fills a missing BOS with EOS
        return tokenizer.bos_token_id != tokenizer.eos_token_id


def _opens_with_bos(tokenizer: Any) -> bool:
    return tokenizer.encode("a")[0] == tokenizer.bos_token_id
