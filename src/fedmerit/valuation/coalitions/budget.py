from fedmerit.valuation.planning import choose_budget as choose_budget
