"""An unpenalised logistic regression on pooled files, with pandas and scikit-learn."""

import sys

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

if __name__ == "__main__":
    solver, *files = sys.argv[1:]
    rows = pd.concat(map(pd.read_csv, files), ignore_index=True)
    labels, inputs = rows.pop("y").to_numpy(), pd.get_dummies(rows, drop_first=True)
    model = LogisticRegression(C=np.inf, solver=solver, tol=1e-8, max_iter=1000)
    model.fit(inputs.to_numpy(float), labels)
