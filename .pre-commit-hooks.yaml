- id: qmlx-lint
  name: qmlx-lint
  description: Find what makes a prompt change between turns.
  entry: qmlx-lint --force-exclude
  language: python
  files: '(?i)(\.(py|go|rs|[cm]?[jt]s|[jt]sx|prompty?|j2|jinja2?)|(prompt|system|agent).*\.(mdx?|markdown|txt|tmpl|tpl|hbs|mustache|ya?ml|toml|jsonl?|ndjson))$'
  require_serial: true
