"""One module for each page. Each turns the live Store and a query into what its template shows."""
