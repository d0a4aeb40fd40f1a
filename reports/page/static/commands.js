// A Copy button beside every command.

async function copyCommand(button) {
  const command = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    // A page that came over plain HTTP, or sits in a frame, has no clipboard.
    getSelection().selectAllChildren(command);
    button.textContent = "Selected: copy it";
  }
  button.addEventListener("blur", () => (button.textContent = "Copy"), { once: true });
}

for (const command of document.querySelectorAll("pre.command")) {
  const box = element("div", { className: "copyable" });
  command.replaceWith(box);
  box.append(command, element("button", { type: "button", ariaLive: "polite" }, "Copy"));
}

// On the document, so that it also serves the commands that a cell's view shows.
document.addEventListener("click", ({ target }) => target.matches(".copyable > button") && copyCommand(target));
