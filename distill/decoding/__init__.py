"""The one decoding loop and its lossless verification rules."""
