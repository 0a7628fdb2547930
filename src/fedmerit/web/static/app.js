// Conveniences only: every page also works without this script.
"use strict";
document.documentElement.classList.add("js");

const say = (text) => { document.getElementById("busy").textContent = text; };

function upload(input) {
  const files = [...input.files], limit = Number(document.body.dataset.limit);
  const problem = document.getElementById("too-large");
  problem.hidden = files.reduce((total, file) => total + file.size, 0) <= limit;
  if (!problem.hidden) {
    input.value = "";
    problem.focus();
  } else if (files.length) {
    input.form.requestSubmit();
  }
}

function acceptDrops(zone) {
  const input = zone.querySelector("input[type=file]");
  // A file that missed the zone would otherwise replace the page.
  addEventListener("dragover", (event) => { event.preventDefault(); zone.classList.add("over"); });
  addEventListener("dragleave", () => zone.classList.remove("over"));
  addEventListener("drop", (event) => {
    zone.classList.remove("over");
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    input.files = event.dataTransfer.files;
    upload(input);
  });
}

// Replaces the live part, and reloads once the page has become another.
async function follow(live) {
  try {
    const reply = await fetch(location.href);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    const next = page.getElementById("live");
    if (next?.dataset.state !== live.dataset.state) return location.reload();
    if (next.innerHTML !== live.innerHTML) live.replaceChildren(...next.childNodes);
    say("");
  } catch {
    say("The app does not answer. A run goes on without it.");
  }
  setTimeout(follow, Number(live.dataset.every) * 1000, live);
}

addEventListener("DOMContentLoaded", () => {
  for (const input of document.querySelectorAll("input[type=file]")) {
    input.addEventListener("change", () => upload(input));
  }
  for (const part of document.querySelectorAll("[data-submits]")) {
    part.addEventListener("change", ({ target }) => target.form.requestSubmit(target.form.elements[part.dataset.submits]));
  }
  document.querySelectorAll(".drop").forEach(acceptDrops);
  document.querySelectorAll("#live").forEach((live) => setTimeout(follow, 500, live));
});

// Each change of a form is sent as it is made, one request after another.
const saving = { form: null, timer: 0, done: Promise.resolve(), pending: 0, hasFailed: false };

function save() {
  const form = saving.form;
  clearTimeout(saving.timer);
  saving.form = null;
  if (form) {
    saving.pending += 1;
    saving.done = saving.done.then(() => send(form)).then(() => { saving.pending -= 1; });
  }
  return saving.done;
}

async function send(form) {
  const typed = [...new FormData(form)].filter(([, value]) => typeof value === "string");
  const body = new URLSearchParams([...typed, ["autosave", "1"]]);
  let answer = { note: "The app does not answer, so this change is not saved. Start it again, and retype the change there." };
  try {
    const headers = { Accept: "application/json" };
    answer = await (await fetch(form.getAttribute("action"), { method: "POST", body, headers })).json();
  } catch { /* The note above stands. */ }
  saving.hasFailed = !answer.base;
  if (answer.base) form.elements.base.value = answer.base;
  say(answer.note);
}

const isSaving = () => saving.form !== null || saving.pending > 0;

addEventListener("input", (event) => {
  if (!event.target.form?.matches("[data-saves]") || event.target.type === "file") return;
  clearTimeout(saving.timer);
  saving.form = event.target.form;
  saving.timer = setTimeout(save, 400);
});

addEventListener("click", async (event) => {
  const link = event.target.closest("a[href]");
  if (!link || !isSaving() || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  await save();
  location.assign(link.href);
});

addEventListener("beforeunload", (event) => {
  if (isSaving() || saving.hasFailed) event.preventDefault();
  save();
});

let sent = null;
addEventListener("submit", async (event) => {
  const form = event.target;
  // A second click would upload the same files twice.
  if (sent === form) return event.preventDefault();
  if (saving.form === form) saving.form = null;
  if (isSaving()) {
    event.preventDefault();
    await save();
    return form.requestSubmit(event.submitter);
  }
  saving.hasFailed = false;
  sent = form;
  setTimeout(() => { sent = null; }, 3000);
  say(form.dataset.busy ?? "");
});
addEventListener("pageshow", () => say(""));

// A link to a field opens whatever it is folded in.
function reveal() {
  const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  const fold = target?.closest("details");
  if (!fold) return;
  fold.open = true;
  target.scrollIntoView();
  target.focus();
}
addEventListener("DOMContentLoaded", reveal);
addEventListener("hashchange", reveal);
