"""Whole-checkpoint jobs, one module each. All stream, in bounded memory."""
