"""Architecture search: methods as rows of settings, and the bilevel step that runs them."""
