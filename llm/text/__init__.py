"""Tokenizers and chat templates. The decoder works in token ids, and takes only the stop tokens from here."""
