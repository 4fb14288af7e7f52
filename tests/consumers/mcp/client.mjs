// An MCP client that uses the TypeScript SDK. It reads a job from stdin and prints the results.
import { json } from "node:stream/consumers";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const { mode, argv, url, token, calls } = await json(process.stdin);
const client = new Client(
  { name: "test", version: "1" },
  { capabilities: { elicitation: { form: {} } }, versionNegotiation: { mode } },
);
const questions = [];
client.setRequestHandler("elicitation/create", ({ params }) => {
  questions.push(params.message);
  return { action: "accept", content: { allow: "once" } };
});

const requestInit = { headers: { Authorization: `Bearer ${token}` } };
await client.connect(
  url
    ? new StreamableHTTPClientTransport(new URL(url), { requestInit })
    : new StdioClientTransport({ command: argv[0], args: argv.slice(1), env: process.env }),
);
const { tools } = await client.listTools();
const results = [];
for (const [name, args] of calls) results.push(await client.callTool({ name, arguments: args }));
const version = client.getNegotiatedProtocolVersion();
console.log(JSON.stringify({ version, tools, results, questions }));
await client.close();
