tenants:
  - {name: bolt, api_keys: bolt-key, scope: organization, priority: low}
  - {name: users, scope: user}
  - {name: once, scope: request}
