// Ask `flwr-nmi report --watch` for news. A page that is opened from a file may not fetch another,
// but it may load a script. So the answers are scripts, which call `reportIs` and `takeIn`.

const POLL_MILLISECONDS = 1000;
const PATIENCE_MILLISECONDS = 10000; // for one request
const SILENCE_MILLISECONDS = 30000; // after which the watcher is taken to be gone

function watch(addresses) {
  const status = element("p", { className: "updated note", role: "status" });
  let version = addresses.version;
  let updatedAt = new Date(document.lastModified);
  let heartbeat; // it changes while the watcher lives, and is null once that has ended
  let heardAt = Date.now();
  let askedForContentAt = 0;
  let isReachable = true;

  // Each request stands alone, so one that hangs or fails does not stop the next.
  function load(address) {
    const script = element("script", { src: `${address}?${Date.now()}` });
    script.onerror = () => {
      isReachable = false;
      askedForContentAt = 0;
    };
    document.head.append(script);
    setTimeout(() => script.remove(), PATIENCE_MILLISECONDS);
  }

  function showStatus() {
    let text = `Updated at ${updatedAt.toLocaleTimeString()}.`;
    if (heartbeat === null || Date.now() - heardAt > SILENCE_MILLISECONDS) {
      text += " Updates have ended, as flwr-nmi is no longer watching.";
    } else if (!isReachable) {
      text += " The report cannot be reached; trying again.";
    }
    // A screen reader announces the status whenever it is set.
    if (status.textContent !== text) {
      status.textContent = text;
    }
  }

  window.reportIs = (latest) => {
    if (latest.beat !== heartbeat) {
      heardAt = Date.now();
    }
    heartbeat = latest.beat;
    isReachable = true;
    const isWaiting = Date.now() - askedForContentAt <= PATIENCE_MILLISECONDS;
    if (latest.version !== version && !isWaiting) {
      askedForContentAt = Date.now();
      load(addresses.content);
    }
    showStatus();
  };

  window.takeIn = (content) => {
    askedForContentAt = 0;
    version = content.version;
    updatedAt = new Date();
    updatePage(content);
    showStatus();
  };

  document.body.append(status);
  showStatus();
  setInterval(() => {
    load(addresses.status);
    showStatus();
  }, POLL_MILLISECONDS);
}
