"""The further experiments of Luo et al. (arXiv:2601.07422), one file each. A new one is added to `RECIPES`."""

from anchorlens.experiments import answer_only, idk, saliency, token_patch

RECIPES = {
    recipe.name: recipe for recipe in (token_patch.RECIPE, answer_only.RECIPE, saliency.RECIPE, idk.RECIPE)
}
