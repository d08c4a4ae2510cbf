// A real OpenID Connect provider on loopback: node provider.mjs PORT
// Each client gets JWT access tokens, for the audience that it asks for as `resource=urn:AUDIENCE`.
import Provider from 'oidc-provider';

const port = Number(process.argv[2]);
const client = (id) => ({
  client_id: id, client_secret: 'test', grant_types: ['client_credentials'], redirect_uris: [], response_types: [],
});

new Provider(`http://127.0.0.1:${port}`, {
  clients: ['acme', 'newcomer', 'brief'].map(client),
  ttl: { ClientCredentials: (context, token) => (token.clientId === 'brief' ? 1 : 600) },
  features: {
    clientCredentials: { enabled: true },
    resourceIndicators: {
      getResourceServerInfo: (context, resource) => ({ scope: '', audience: resource.slice(4), accessTokenFormat: 'jwt' }),
    },
  },
}).listen(port, '127.0.0.1');
