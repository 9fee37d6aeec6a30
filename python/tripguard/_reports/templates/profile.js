// Opening thousands of branches at once would freeze the page, and help nobody.
const MOST_OPENED = 200;

function search(tree, query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const shown = new Set();
  const opened = new Set();
  let matches = 0;
  for (const guard of tree.querySelectorAll("details > p")) {
    const text = `${guard.parentElement.dataset.source} ${guard.textContent}`.toLowerCase();
    guard.hidden = !words.every((word) => text.includes(word));
    if (guard.hidden) continue;
    matches += 1;
    for (let branch = guard.parentElement; branch.matches(".branches details"); branch = branch.parentElement) {
      shown.add(branch);
      if (words.length && matches <= MOST_OPENED) opened.add(branch);
    }
  }
  for (const branch of tree.querySelectorAll("details")) {
    branch.hidden = !shown.has(branch);
    branch.open = opened.has(branch);
  }
  tree.querySelector("output").textContent = words.length ? `${matches} found` : "";
}

for (const tree of document.querySelectorAll("div.guards")) {
  const input = tree.querySelector("input");
  input.addEventListener("input", () => search(tree, input.value));
}

// A link may lead to a function that is folded away.
function unfold() {
  const target = document.getElementById(location.hash.slice(1));
  const details = target?.closest("section").querySelector("details.function");
  if (!details) return;
  details.open = true;
  target.scrollIntoView();
}
addEventListener("hashchange", unfold);
unfold();
