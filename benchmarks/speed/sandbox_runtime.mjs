// Runs each line of stdin under sandbox-runtime, and prints its exit code and stdout as JSON.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";

const [library, settings] = process.argv.slice(2);
const { SandboxManager } = await import(library);
await SandboxManager.initialize(JSON.parse(readFileSync(settings, "utf8")));

for await (const line of createInterface({ input: process.stdin })) {
  const command = await SandboxManager.wrapWithSandbox(line);
  const child = spawn(command, { shell: true, stdio: ["ignore", "pipe", "inherit"] });
  const [output, [code]] = await Promise.all([text(child.stdout), once(child, "exit")]);
  SandboxManager.cleanupAfterCommand();
  console.log(JSON.stringify([code, output]));
}
await SandboxManager.reset();
