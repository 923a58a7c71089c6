// Finals as SubRip, cut into cues as the server cuts them.

const CUE_SECONDS = 7;
const CUE_CHARACTERS = 84;

export const voice = ({ speaker }) => (speaker ? `Speaker ${speaker}: ` : "");

/** `text` has the spacing, which some scripts do without, so the words are found in it. */
function* cues({ text, words, speaker }) {
  let cue = null;
  let at = 0;
  for (const { word, start, end } of words) {
    const spaced = text.slice(at, text.indexOf(word, at) + word.length);
    at += spaced.length;
    if (cue && (cue.text + spaced).length <= CUE_CHARACTERS && end - cue.start <= CUE_SECONDS) {
      Object.assign(cue, { end, text: cue.text + spaced });
    } else {
      if (cue) yield cue;
      cue = { start, end, text: word, speaker };
    }
  }
  if (cue) yield cue;
}

const time = (seconds) => new Date(Math.round(1000 * seconds)).toISOString().slice(11, 23).replace(".", ",");

export function srt(finals) {
  const inOrder = finals.flatMap((final) => [...cues(final)]).sort((one, other) => one.start - other.start);
  const blocks = inOrder.map((cue, index) => {
    const end = Math.max(cue.end, cue.start + 0.001);
    const untagged = cue.text.replaceAll("<", "‹").replaceAll(">", "›"); // SubRip cannot escape a tag
    return `${index + 1}\n${time(cue.start)} --> ${time(end)}\n${voice(cue)}${untagged}\n\n`;
  });
  return blocks.join("");
}
