// Put a later round's content into the page, without disturbing the reader.

function updatePage(content) {
  // New cards above the reader move everything down, so the place is kept by a section in view.
  const isInView = (section) => section.offsetParent && section.getBoundingClientRect().bottom > 0;
  const anchor = [...main.querySelectorAll("section")].find(isInView);
  const anchorTop = anchor?.getBoundingClientRect().top;

  document.title = content.title;
  merge(main, element("template", { innerHTML: content.main }).content);
  fillTables();
  drawVisibleCharts();

  if (anchor?.isConnected && scrollY) {
    scrollBy(0, anchor.getBoundingClientRect().top - anchorTop);
  }
  if (dialog.open) {
    followHistory();
  }
}

// Make `old` hold what `fresh` does. An element with a key stays, and with it what the reader did.
function merge(old, fresh) {
  const oldByKey = new Map([...old.children].map((child) => [child.dataset.key, child]));
  const wanted = [...fresh.children].map((child) => {
    const kept = child.dataset.key && oldByKey.get(child.dataset.key);
    // Charts and tables are filled from their data, and not from the new HTML.
    if (kept && !kept.matches(".chart, .clients")) {
      merge(kept, child);
    }
    return kept || child;
  });
  for (const child of [...old.children]) {
    if (!wanted.includes(child)) {
      purgeCharts(child);
      child.remove();
    }
  }
  // An element that is moved loses its focus and its scrolling, so one in its place is left there.
  wanted.forEach((child, index) => {
    if (old.children[index] !== child) {
      old.insertBefore(child, old.children[index] ?? null);
    }
  });
}
