"""The verbs, each a short script over the parts below, and the steps that they share."""
