// Starts Vite in the current directory, edits a module, and prints what a browser would receive.
import { once } from "node:events";
import { appendFileSync } from "node:fs";

const { createServer } = await import(`${process.cwd()}/node_modules/vite/dist/node/index.js`);
const server = await createServer({ logLevel: "error", server: { host: "127.0.0.1" } });
const watcherReady = once(server.watcher, "ready");
await server.listen();
const [url] = server.resolvedUrls.local;

const source = await (await fetch(`${url}main.js`)).text();
console.log(source.match(/"VITE_TITLE": "\w+"/)[0], source.includes("private"));

const socket = new WebSocket(url.replace("http", "ws"), "vite-hmr");
const receiveMessage = async () => JSON.parse((await once(socket, "message"))[0].data);
console.log((await receiveMessage()).type);
await watcherReady;
appendFileSync("main.js", "console.log('edited')\n");
const { type, updates } = await receiveMessage();
console.log(type, updates[0].path);

socket.close();
await server.close();
