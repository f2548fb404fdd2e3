// Find clients by their names, or by the words in which the page describes them.

function wordsIn(text) {
  return text
    .toLowerCase()
    .split(/[\s\-_.:/]+/)
    .filter(Boolean);
}

// "group 2" finds that group's members. Any other number counts in a name alone.
function matchesSearch(client, words) {
  if (words[0] === "group" && client.group) {
    return words.length === 1 || words[1] === String(client.group);
  }
  const name = `${client.name} ${client.fullName}`.toLowerCase();
  const hasNumber = words.some((word) => /\d/.test(word));
  const description = hasNumber ? [] : wordsIn(client.words.replace(/[,;()]/g, " "));
  const isFound = (word) =>
    name.includes(word) || description.some((each) => each.startsWith(word));
  return words.every(isFound);
}

function isNamedExactly(client, words) {
  return [client.name, client.fullName].some((name) => wordsIn(name).join() === words.join());
}
