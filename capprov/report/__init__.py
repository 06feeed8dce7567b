"""The report: sentences, figures and tables made from a study's tables, and one offline HTML page that holds them."""
