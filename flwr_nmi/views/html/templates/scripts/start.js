// Fill the tables, listen for the reader's clicks, and draw the charts.

fillTables();

document.addEventListener("click", ({ target }) => {
  if (target.matches("button.client")) {
    openStory(target, target.textContent);
  }
});
document.addEventListener("toggle", drawVisibleCharts, { capture: true }); // it does not bubble
window.addEventListener("popstate", followHistory);
dialog.addEventListener("close", leaveStory);
dialog.addEventListener("click", closeOnBackdrop);

// Charts are slow to draw, so the browser gets to show the text first.
setTimeout(() => {
  drawVisibleCharts();
  followHistory();
  const addresses = dataOf(dialog);
  if (addresses) {
    watch(addresses);
  }
});
