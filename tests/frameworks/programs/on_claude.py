import claude_agent_sdk
import scripted
from openinference.instrumentation.claude_agent_sdk import ClaudeAgentSDKInstrumentor

ClaudeAgentSDKInstrumentor().instrument()
url = scripted.serve(
    "Bash", lambda name, command: {"command": command, "timeout": 1000 * scripted.seconds(name)}
)
offline = {
    "ANTHROPIC_BASE_URL": url,
    "ANTHROPIC_API_KEY": "none",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # Or a command that is late runs on.
}


async def rollout(name):
    options = claude_agent_sdk.ClaudeAgentOptions(allowed_tools=["Bash"], env=offline)
    async for _ in claude_agent_sdk.query(prompt=scripted.prompt(name), options=options):
        pass


scripted.run_all(rollout)
