"""What mixtures add, by kind of input: a forest or a network teaches the default student, without labels."""

import tempfile

import numpy as np
import pandas as pd
from common import print_table
from sklearn import datasets
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tutee

SETS = {
    "digits": datasets.load_digits(return_X_y=True),
    "breast cancer": datasets.load_breast_cancer(return_X_y=True),
    "synthetic, 5 classes": datasets.make_classification(3000, 20, n_informative=10, n_classes=5, random_state=0),
}
TEACHERS = {
    "array": lambda: make_pipeline(StandardScaler(), MLPClassifier((256,), max_iter=600, random_state=0)),
    "table": lambda: RandomForestClassifier(200, random_state=0),
}

if __name__ == "__main__":
    rows = []
    with tempfile.TemporaryDirectory() as cache_dir:
        for name, (values, y) in SETS.items():
            for form, new_teacher in TEACHERS.items():
                x = pd.DataFrame(values).add_prefix("x") if form == "table" else values
                x, x_test, y_train, y_test = train_test_split(x, y, test_size=0.5, random_state=1)
                teacher = new_teacher().fit(x, y_train)
                options = {"data": x, "eval_data": (x_test, y_test), "metric": "accuracy", "cache_dir": cache_dir}
                runs = [tutee.distill(teacher, mixtures=count, quiet=True, **options).report for count in (0, None)]
                scores = [runs[0]["models"]["teacher"]["score"], *(run["models"]["student"]["score"] for run in runs)]
                rows.append([name, form, *np.round(100 * np.array(scores), 1)])
    print_table(["Data", "Given as", "Teacher", "Without mixtures", "With"], rows)
