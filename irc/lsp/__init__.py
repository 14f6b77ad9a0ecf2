"""The language server: `document` analyzes a .ir file, and `server` speaks the protocol."""
