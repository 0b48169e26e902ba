"""Which way a metric is better, where its name leaves no doubt."""

import re

_LOWER = {
    *("loss", "error", "err", "nll", "perplexity", "ppl", "brier", "ece", "distance"),
    *("mae", "mse", "rmse", "mape", "wer", "cer", "fid", "hd95", "hausdorff"),
}
_HIGHER = {
    *("accuracy", "acc", "f1", "auroc", "auc", "auprc", "ap", "map", "precision", "recall"),
    *("sensitivity", "specificity", "dice", "iou", "miou", "jaccard", "mcc", "kappa", "r2"),
    *("match", "bleu", "rouge", "psnr", "ssim", "ndcg", "mrr"),
}
# These say which samples or which variant, and leave the direction alone.
_NEUTRAL = {
    *("test", "val", "validation", "eval", "client", "mean", "average", "avg", "score", "rate"),
    *("macro", "micro", "weighted", "balanced", "top", "at", "label", "exact", "roc", "pr"),
    *("pixel", "token"),
}
_TURNING = {
    *("neg", "negative", "minus", "inv", "inverse", "per"),
    *("reduction", "decrease", "drop", "gain", "improvement"),
}


def direction_of(metric: str) -> str | None:
    """Returns "max" or "min", or None for a name such as "accuracy_drop" or "regret"."""
    words = [word for word in metric.lower().split("_") if word]
    if _TURNING.intersection(words):
        return None
    known = [word if word in _LOWER | _HIGHER else re.sub(r"\d+$", "", word) for word in words]
    telling = [word for word in known if word and word not in _NEUTRAL]
    if telling and telling[-1] in _LOWER:  # As in "dice_loss".
        return "min"
    return "max" if telling and _HIGHER.issuperset(telling) else None
