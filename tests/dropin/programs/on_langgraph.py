import sys

import noisy
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from openinference.instrumentation.langchain import get_current_span
from opentelemetry import trace

noisy.instrument("langchain", "LangChainInstrumentor")


@tool
def build() -> str:
    """Builds the project."""
    if sys.argv[1] == "marked and current":
        get_current_span().set_attribute("gen_ai.operation.name", "execute_tool")
        with trace.use_span(get_current_span()):
            return noisy.work(sys.argv[2])
    return noisy.work(sys.argv[2])


request = AIMessage("", tool_calls=[{"name": "build", "args": {}, "id": "c1"}])
model = GenericFakeChatModel(messages=iter([request, AIMessage("built")]))
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([build]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")
graph.compile().invoke({"messages": [("user", "Build it.")]})
