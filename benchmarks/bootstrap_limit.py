"""Find the level of the parametric bootstrap of a bounded `chisq`, with infinitely many clusters.

python benchmarks/bootstrap_limit.py

It uses nothing of simstudy, so it tells the method's own error from any in `bootstrap_levels.py`,
whose population it has. In the limit the sample's W and W + n B are normal about the population's,
and a deviance is a squared distance from a cone.
"""

import numpy as np
from scipy.linalg import null_space
from scipy.optimize import nnls

ITEMS, SIZE, RESAMPLES = 5, 5, 60
LOADINGS, BETWEEN_VARIANCE = np.full(ITEMS, 0.7), 0.25
COMMON = np.outer(LOADINGS, LOADINGS)
WITHIN = COMMON + 0.51 * np.eye(ITEMS)
ROOTS = np.linalg.cholesky([WITHIN, WITHIN + SIZE * BETWEEN_VARIANCE * COMMON])
WEIGHTS = np.sqrt([(SIZE - 1) / 2, 1 / 2])[:, None, None]
REPLICATIONS = {0: 20_000, 1: 5_000, 3: 5_000}  # by the true between residuals, in their errors


def whitened(within: np.ndarray, between: np.ndarray) -> np.ndarray:
    """Return a change of W and B in units of its sampling error."""
    whiten = np.linalg.inv(ROOTS)
    return (WEIGHTS * (whiten @ [within, within + SIZE * between] @ whiten.mT)).ravel()


def directions() -> tuple[np.ndarray, np.ndarray]:
    """Return a basis of what the unbounded parameters cannot fit, and the bounded ones' slopes."""
    unit, zero = np.eye(ITEMS), 0 * COMMON
    by_loading = [np.outer(e, LOADINGS) + np.outer(LOADINGS, e) for e in unit]
    free = [whitened(own, BETWEEN_VARIANCE * own) for own in by_loading]
    free += [whitened(np.diag(e), zero) for e in unit] + [whitened(zero, COMMON)]
    return null_space(np.array(free)), np.array([whitened(zero, np.diag(e)) for e in unit])


LEFT, BOUNDED = directions()
SLOPES = (BOUNDED @ LEFT).T
ERRORS = np.sqrt(np.diag(np.linalg.inv(SLOPES.T @ SLOPES)))


def fits(residuals: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw a sample for each row of between residuals. Return `chisq`, and their estimates."""
    noise = rng.standard_normal((len(residuals), 2, ITEMS, ITEMS))
    samples = ((noise + noise.mT) / 2).reshape(len(noise), -1) + residuals @ BOUNDED
    estimates, distances = zip(*(nnls(SLOPES, own) for own in samples @ LEFT), strict=True)

    # The saturated model is bounded too: apart from the factor, its B is semidefinite.
    changes = ROOTS @ (samples.reshape(noise.shape) / WEIGHTS) @ ROOTS.mT
    apart = null_space(LOADINGS[None]) / np.sqrt(0.51)
    sizes = np.linalg.eigvalsh(apart.T @ (changes[:, 1] - changes[:, 0]) @ apart)
    saturated = (np.minimum(sizes, 0) ** 2).sum(axis=1) * (SIZE - 1) / (2 * SIZE)
    return np.square(distances) - saturated, np.array(estimates)


def rejects(chisq: np.ndarray, drawn_from: np.ndarray, rng: np.random.Generator) -> float:
    as_large = sum(fits(drawn_from, rng)[0] >= chisq for _ in range(RESAMPLES))
    return float(100 * np.mean((as_large + 1) / (RESAMPLES + 1) < 0.05))


def main() -> None:
    rng = np.random.default_rng(25)
    print("True residuals   95% point   Bootstrap   With insignificant estimates set to 0")
    for distance, count in REPLICATIONS.items():
        chisq, estimates = fits(np.tile(distance * ERRORS, (count, 1)), rng)
        shrunk = estimates * (estimates > 1.645 * ERRORS)
        plain, tested = (rejects(chisq, own, rng) for own in (estimates, shrunk))
        print(f"{distance:7} errors {np.quantile(chisq, 0.95):11.1f} {plain:11.1f} {tested:11.1f}")


if __name__ == "__main__":
    main()
