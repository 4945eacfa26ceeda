// The form that asks for the read token.

import { fill, h } from "./dom.js";
import { offerToken } from "./server.js";

export function whatIsWrong(error) {
  if (error.status !== 401) return "The view does not answer. Try again.";
  return error.message.includes("that is the send token")
    ? "That is the send token, which is for sandboxes. The read token is in the view's address."
    : "That is not this view's read token. Unless it was set, it is new at each start.";
}

/** People paste the whole address as often as the token. */
function tokenIn(pasted) {
  if (!/^https?:|[?&]token=/.test(pasted)) return pasted;
  return new URLSearchParams(pasted.split("?").at(-1)).get("token");
}

export function tokenForm(complaint, done) {
  const input = h("input", { type: "password", ariaLabel: "Read token", placeholder: "Read token" });
  const wrong = h("p.wrong", { role: "alert" }, complaint);
  const onsubmit = async (event) => {
    event.preventDefault();
    const token = tokenIn(input.value.trim());
    const problem = token ? await offerToken(token).catch(whatIsWrong) : "There is no token in that.";
    if (!problem) return done();
    fill(wrong, problem);
    input.select();
  };
  return h(
    "form.welcome",
    { onsubmit },
    h("h1", "This view needs its read token"),
    h("p", "Paste the address that the view printed when it started, or the token from it."),
    h("div.bar", input, h("button", "Open")),
    wrong,
  );
}
