"""Cross-entropy that reads 16-bit logits as they are, and saves two numbers a token for backward."""

from torch import Tensor, nn

from speed_strategy.ops.loss import LossOptions, check_options, check_target, reduce_losses, token_losses


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_cap: float | None = None,
) -> Tensor:
    """The cross-entropy of `logits` [..., classes] and integer labels `target` [...], in fp32 for 16-bit logits.

    Args:
        ignore_index: Tokens with this label have no loss and no gradient, and don't count towards the mean.
        reduction: "mean", "sum", or "none" for a loss of the shape of `target`.
        label_smoothing: The share of each label's probability that is spread evenly over all classes.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2` to each token's loss.
        logit_cap: First replaces the logits by `logit_cap * tanh(logits / logit_cap)`.
    """
    options = LossOptions(ignore_index, label_smoothing, z_loss, logit_cap)
    check_options(options, reduction)
    check_target(target, "logits", logits)
    if logits.shape[-1] == 0:
        raise ValueError(f"logits has shape {tuple(logits.shape)}. Its last dimension needs at least one class.")
    target = target.long()
    return reduce_losses(token_losses(logits, target, options), target, ignore_index, reduction)


class CrossEntropyLoss(nn.Module):
    """`cross_entropy` as a module. Unlike in `torch.nn.CrossEntropyLoss`, the classes are the last dimension."""

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        logit_cap: float | None = None,
    ) -> None:
        super().__init__()
        check_options(LossOptions(ignore_index, label_smoothing, z_loss, logit_cap), reduction)
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.logit_cap = logit_cap

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            logits,
            target,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            logit_cap=self.logit_cap,
        )
