// Asks for the admin token when the router wants one, and keeps it for as long as this tab is open.

const KEY = "admin token";
const byId = (id) => document.getElementById(id);

export class Refused extends Error {}

export function tokenHeaders() {
  const token = sessionStorage.getItem(KEY);
  return token ? { Authorization: `Bearer ${token}` } : {};
}

/** `reply` is the router's 401, which a token mends, or its 403, which none does. */
export async function lock(reply) {
  const wantsToken = reply.status === 401;
  const wasWrong = sessionStorage.getItem(KEY) != null;
  const cause = wantsToken ? (wasWrong ? "That token is wrong." : "Enter this router's admin_token.") : await reply.text();
  const isNew = byId("sign-in").hidden;
  byId("sign-in-cause").textContent = cause;
  byId("sign-in-fields").hidden = !wantsToken;
  setLocked(true);
  if (isNew) byId("token").focus();
}

export function setLocked(isLocked) {
  byId("sign-in").hidden = !isLocked;
  for (const part of document.querySelectorAll("main, nav, #summary")) part.hidden = isLocked;
}

export function onToken(retry) {
  byId("sign-in").addEventListener("submit", (event) => {
    event.preventDefault();
    sessionStorage.setItem(KEY, byId("token").value.trim());
    byId("token").value = "";
    retry();
  });
}
