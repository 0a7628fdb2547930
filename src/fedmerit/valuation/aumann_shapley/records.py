from fedmerit.valuation.aumann_shapley.basis import GROUPS as GROUPS
from fedmerit.valuation.aumann_shapley.basis import FoldSums as FoldSums
from fedmerit.valuation.aumann_shapley.basis import marginal_value as marginal_value
from fedmerit.valuation.aumann_shapley.basis import value_weights as value_weights
