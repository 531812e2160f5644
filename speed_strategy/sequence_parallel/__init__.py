"""Splits each sequence over several ranks inside transformers' decoders (Ulysses: Jacobs et al., arXiv 2309.14509).

The ranks of a group give a decoder the same inputs, and all get its full outputs. In between, each holds a share of the
tokens, but for attention, where it holds all tokens of a share of the heads. Backward is the exact transpose of that,
so the gradients add up over the ranks as if each had run the whole pass, and the engine takes their mean as ever.
"""

from speed_strategy.sequence_parallel.decoders import SequenceParallel
from speed_strategy.sequence_parallel.split import Unsplittable, share_of
from speed_strategy.sequence_parallel.stack import running_whole

__all__ = ["SequenceParallel", "Unsplittable", "running_whole", "share_of"]
