"""Between text and tokens: tokenizers, chat templates, grammars, and parsers of answers."""
