"""The analyst's side: asking for approval, delivering the results, and checking the signatures."""
