// The page for a visitor without the token. This browser may hold it from an earlier visit.

const enter = (token) => location.replace(`?token=${encodeURIComponent(token)}${location.hash}`);

if (localStorage["trl_ext.token"] && !location.search) enter(localStorage["trl_ext.token"]);

document.forms[0].addEventListener("submit", async (event) => {
  event.preventDefault();
  const request = fetch("login", { method: "POST", body: document.querySelector("#password").value });
  const answer = await request.then((response) => response.json()).catch(() => ({ failure: "The server does not answer." }));
  if (answer.token) enter(answer.token);
  else Object.assign(document.querySelector(".notice"), { textContent: answer.failure, hidden: false });
});
