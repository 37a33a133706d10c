/* For narrow screens: figures and diagrams enlarge, and a table that would scroll sideways stacks. */
(() => {
  function add(parent, tag, properties = {}) {
    return parent.appendChild(Object.assign(document.createElement(tag), properties));
  }

  /** A copy that is never under the size it was drawn for, at which its text is as large as the page's. */
  function largeCopy(figure) {
    const drawing = figure.querySelector(":scope > svg")?.cloneNode(true);
    if (drawing) {
      drawing.setAttribute("width", Math.max(1.4 * drawing.getAttribute("width"), Math.min(innerWidth, 900)));
      return drawing;
    }
    const image = [...figure.querySelectorAll("img")].find((one) => one.offsetParent);
    const width = Math.max(image.getAttribute("width"), Math.min(image.naturalWidth, innerWidth));
    return Object.assign(new Image(), { src: image.currentSrc || image.src, alt: image.alt, width });
  }

  function enlarge(figure) {
    const dialog = add(document.body, "dialog", { className: "enlarged", ariaLabel: "Enlarged figure" });
    add(dialog, "button", { className: "button", textContent: "Close" });
    const scroller = add(dialog, "div", { className: figure.className, tabIndex: 0, role: "group", ariaLabel: "The figure" });
    scroller.append(largeCopy(figure));
    dialog.addEventListener("click", () => dialog.close());
    dialog.addEventListener("keydown", (event) => event.key === "Escape" && dialog.close());
    dialog.addEventListener("close", () => dialog.remove());
    dialog.showModal();
  }

  for (const figure of document.querySelectorAll("figure.computed, figure.diagram")) {
    add(figure, "button", { className: "button enlarge", textContent: "Enlarge" });
    figure.addEventListener("click", ({ target }) => target.closest("img, svg, .enlarge") && enlarge(figure));
  }

  const overflows = (element) => element.scrollWidth > element.clientWidth;

  /** Call back when an element first shows, and whenever its width or its font changes. */
  function onWidth(element, callback) {
    document.fonts.addEventListener("loadingdone", callback);
    let width = 0;
    new ResizeObserver(() => {
      if (width !== element.clientWidth) document.fonts.ready.then(() => requestAnimationFrame(callback));
      width = element.clientWidth;
    }).observe(element);
  }

  // Each row becomes a block, and each cell takes its column's heading as a label.
  for (const table of document.querySelectorAll(".pst-scrollable-table-container > table")) {
    const headings = [...(table.tHead?.rows[0].cells ?? [])].map((cell) => cell.textContent.trim());
    for (const cell of table.querySelectorAll("td")) cell.dataset.label = headings[cell.cellIndex] ?? "";
    onWidth(table.parentElement, () => {
      table.classList.remove("stacked");
      table.classList.toggle("stacked", overflows(table.parentElement));
    });
  }
})();
