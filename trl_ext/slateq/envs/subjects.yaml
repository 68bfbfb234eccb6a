# Model-written subjects of titles. For each topic, 12 to train on, then 3 for validation, then 5 for the test.
gossip: [red carpet feuds, a movie star's divorce, paparazzi photos, Hollywood breakups, famous couples,
  reality TV scandals, an heiress's secret wedding, tabloid rumours, celebrity baby names, influencer drama,
  an actor's new romance, royal family gossip, A-list affairs, a pop idol's ex, who the stars are dating,
  showbiz rivalries, a supermodel's engagement, leaked celebrity texts, a TV host's public meltdown,
  the private lives of the rich and famous]
astrology: [daily horoscopes, zodiac signs, birth charts, Mercury retrograde, tarot readings, Scorpio traits,
  star sign compatibility, rising signs, numerology, the year ahead for Leo, healing crystals, fortune telling,
  Gemini season, palm reading, your moon sign, what Taurus can expect, psychic predictions, Capricorn in love,
  astrological houses, lucky days for Pisces]
gambling: [slot machines, poker bluffs, roulette systems, blackjack odds, online casinos, lottery jackpots,
  betting tips, card counting, scratch cards, Las Vegas high rollers, bookmakers, bingo nights, baccarat,
  placing wagers, Texas hold'em, craps tables, casino bonuses, winning a big bet, raising the stakes at cards,
  sportsbook parlays]
fashion: [summer dresses, designer handbags, runway trends, denim jackets, high heels, capsule wardrobes, street style,
  vintage clothing, tailored suits, winter coats, jewellery and accessories, outfit ideas, silk scarves, haute couture,
  what to wear to a party, leather boots, knitted sweaters, skirts and blouses, catwalk looks, dressing for the office]
cars: [sports cars, engine tuning, electric vehicles, changing a tyre, pickup trucks, manual gearboxes, used car prices,
  brake pads, classic Mustangs, fuel economy, test driving an SUV, turbochargers, oil changes, luxury sedans,
  Ferrari horsepower, hybrid hatchbacks, fixing a clutch, the new Toyota Corolla, motor shows, four-wheel drive]
video games: [Minecraft builds, speedruns, boss fights, PlayStation exclusives, first-person shooters,
  role-playing games, esports tournaments, Nintendo consoles, open-world games, gaming PCs, Fortnite skins,
  retro arcade games, Xbox controllers, multiplayer lobbies, Zelda dungeons, Call of Duty maps, indie platformers,
  levelling up your character, Super Mario, loot drops and side quests]
football: [penalty kicks, the Premier League, World Cup finals, goalkeepers, transfer windows, the offside rule,
  Champions League goals, midfield tactics, soccer drills, famous strikers, free kicks, derby matches, Real Madrid,
  red cards and referees, dribbling past defenders, Manchester United, corner kicks and headers, Messi's hat-tricks,
  relegation battles, the FA Cup]
politics: [election polls, senate debates, campaign speeches, coalition governments, voting rights, the prime minister,
  party conventions, new legislation, foreign policy, parliament, presidential candidates, referendums,
  cabinet reshuffles, swing states, left and right wing parties, Congress, the mayor's race, ballots and turnout,
  the opposition leader, lobbying lawmakers]
money: [index funds, saving for retirement, credit card debt, mortgage rates, the stock market, tax returns,
  monthly budgets, dividends, compound interest, bank accounts, government bonds, inflation, pension plans,
  student loans, building a portfolio, credit scores, buying shares, emergency savings, capital gains, personal finance]
travel: [cheap flights, backpacking in Asia, beach resorts, city breaks, packing a suitcase, hotel reviews,
  tourist visas, Caribbean cruises, a weekend in Paris, holiday itineraries, hostels, sightseeing tours,
  airport layovers, island hopping, a trip to Tokyo, vacation rentals, passports and customs, visiting Lisbon,
  jet lag abroad, honeymoon destinations]
fitness: [push-ups, weight lifting, marathon training, yoga poses, core workouts, squats and lunges, cardio routines,
  stretching, building muscle, gym plans, interval training, pilates, deadlifts, treadmill running, burning calories,
  kettlebell swings, bench presses, warming up before exercise, six-pack abs, pull-ups and planks]
pets: [puppy training, kittens, dog breeds, litter boxes, hamster cages, visits to the vet, talking parrots,
  goldfish tanks, adopting a rescue dog, cat behaviour, pet rabbits, walking on a leash, guinea pigs, grooming a poodle,
  flea treatments, golden retrievers, why cats purr, chew toys, animal shelters, feeding a ferret]
films: [movie trailers, Oscar winners, film directors, horror movies, screenwriting, box office hits, cinematography,
  classic westerns, superhero sequels, film festivals, romantic comedies, special effects, Hitchcock thrillers,
  animated features, plot twists in cinema, Spielberg's blockbusters, film noir, the director's cut, silent pictures,
  Star Wars scenes]
music: [guitar chords, jazz improvisation, piano sonatas, rock bands, drum solos, songwriting, symphony orchestras,
  hip-hop albums, singing lessons, vinyl records, live concerts, violin practice, bass lines, Beethoven,
  melody and harmony, the blues, playing the saxophone, opera arias, Beatles songs, synthesizers and beats]
gardening: [growing tomatoes, pruning roses, compost heaps, flower beds, houseplants, sowing seeds, lawn care,
  greenhouses, pulling weeds, spring bulbs, vegetable plots, potting soil, mulch and fertiliser, trimming hedges,
  watering orchids, planting tulips, raised beds, fruit trees in the backyard, taking plant cuttings,
  perennials and shrubs]
cooking: [pasta recipes, baking bread, roast chicken, knife skills, homemade soup, chocolate cake, stir-fries,
  grilling steak, curry spices, weeknight dinners, salad dressings, making pancakes, risotto, frying eggs,
  slow-cooked stews, pizza dough, apple pie, sauces and marinades, seasoning fish, lasagne from scratch]
history: [the Roman Empire, medieval castles, the French Revolution, ancient Egypt, World War II, Viking raids,
  the Renaissance, Napoleon's campaigns, the Aztecs, the Cold War, Chinese dynasties, the Crusades, the Ottoman sultans,
  the Bronze Age, the American Civil War, Julius Caesar, the Tudor kings, the fall of Constantinople,
  Genghis Khan's conquests, ancient Sparta]
programming: [Python scripts, debugging code, JavaScript frameworks, SQL queries, git branches, unit tests, compilers,
  REST APIs, data structures, memory leaks in C, software architecture, Linux shell commands, refactoring functions,
  Java classes, Docker containers, Rust's borrow checker, code reviews, recursion and loops, TypeScript types,
  web servers and databases]
astronomy: [black holes, distant galaxies, the James Webb telescope, Mars rovers, supernovae, exoplanets,
  the rings of Saturn, the Big Bang, comets and asteroids, neutron stars, solar eclipses, dark matter, the Milky Way,
  Jupiter's moons, NASA probes, nebulae, the expanding universe, Hubble images, quasars and pulsars,
  the outer solar system]
mathematics: [prime numbers, calculus, linear algebra, geometry proofs, probability theory, differential equations,
  topology, the Pythagorean theorem, group theory, infinite series, trigonometry, fractions, eigenvalues,
  the Riemann hypothesis, logarithms, integrals and derivatives, quadratic equations, Fermat's last theorem,
  complex numbers, polynomials]
