"""How likely a language model is to answer a prompt with each of some labels, if it may write nothing else."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import scipy
import torch

from tutee.data.batching import group_by_length
from tutee.errors import TuteeError, listed
from tutee.models.decoders import decoder
from tutee.models.dialect import Dialect
from tutee.models.generation import batch_limits, inferring
from tutee.models.language import LanguageModel
from tutee.models.memory import within_memory

NEGLIGIBLE = 1e-4
"""A branch that is less likely is not followed, and its labels share its chance."""


@dataclass
class Branch:
    labels: set[int] = field(default_factory=set)
    following: dict[int, "Branch"] = field(default_factory=dict)


class Chooser:
    """Walks the tree of the labels' tokens as far as labels share a branch. The prompt is read once."""

    def __init__(self, model: LanguageModel, dialect: Dialect, labels: Sequence[str]) -> None:
        self.model, self.dialect, self.count, self.root = model, dialect, len(labels), Branch()
        capitals = {label[:1].upper() + label[1:]: number for number, label in enumerate(labels)}
        exact = {label: number for number, label in enumerate(labels)}
        spelled = {tuple(dialect.answer(text).tolist()): number for text, number in (capitals | exact).items()}
        if lost := [label for label, n in exact.items() if spelled[tuple(dialect.answer(label).tolist())] != n]:
            raise TuteeError(
                f"The tokenizer of {model.name} cannot tell {listed(lost)} from other labels. Rename them."
            )
        for ids, number in spelled.items():
            branch = self.root
            for token in ids:
                branch = branch.following.setdefault(token, Branch())
                branch.labels.add(number)
        self.columns = sorted({token for ids in spelled for token in ids})
        level, self.depth, self.breadth = [self.root], 1, 1
        while level := [own for branch in level for own in branch.following.values() if len(own.labels) > 1]:
            self.depth, self.breadth = self.depth + 1, max(self.breadth, len(level))

    def chances(self, prompts: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batch by batch: which prompts, and for each a probability for each label."""
        max_rows, max_tokens = batch_limits(self.model)
        sizes = np.array([len(prompt) + self.depth for prompt in prompts])
        max_tokens = max(1, min(max_tokens // self.breadth, 2 * self.model.pass_tokens))

        def walk(group: np.ndarray) -> np.ndarray:
            with inferring(self.model):
                return self._walk([prompts[row] for row in group])

        return within_memory(group_by_length(sizes, max_tokens, max_rows, max_tokens // 16 or 1), walk)

    def _walk(self, prompts: Sequence[np.ndarray]) -> np.ndarray:
        model, found = self.model, np.zeros((len(prompts), self.count))
        reader, place = (
            decoder(model, prompts, self.dialect.start, self.depth),
            {t: i for i, t in enumerate(self.columns)},
        )
        paths = [(row, self.root, 1.0) for row in range(len(prompts))]
        while True:
            logits, going, paths_before, paths = model.head(reader.states)[:, self.columns], [], paths, []
            for line, (own, (row, branch, chance)) in enumerate(
                zip(logits.float().cpu().numpy(), paths_before, strict=True)
            ):
                shares = chance * scipy.special.softmax(own[[place[token] for token in branch.following]].astype(float))
                for share, (token, following) in zip(shares, branch.following.items(), strict=True):
                    if len(following.labels) > 1 and following.following and share >= NEGLIGIBLE:
                        going.append((line, token))
                        paths.append((row, following, share))
                    else:
                        found[row, list(following.labels)] += share / len(following.labels)
            if not going:
                return found
            lines, tokens = torch.tensor(going, device=model.device).T
            reader.keep(lines)
            reader.advance(tokens)
