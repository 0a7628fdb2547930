"""From each site's own file to model inputs that mean the same at every site.

In order: `reading` gives a table, `harmonising` matches its spellings, `agreeing` settles one `schema`
from summaries alone, and `encoding` applies it. `scoring` says what a model's outputs then mean.
"""
