"""One model behind OpenAI's HTTP interface, with concurrent requests in one batch."""
